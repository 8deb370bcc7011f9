"""How long the run is, and what happens at which step."""

from dataclasses import dataclass

from llmtrain.checkpoint.layout import Reason
from llmtrain.config.schema import Config
from llmtrain.data.order import Order

DEFAULT_STEPS = 200


@dataclass(frozen=True)
class Timeline:
    config: Config
    order: Order
    steps: int
    limit: str
    """The key that ends the run."""

    @staticmethod
    def of(config: Config, order: Order) -> "Timeline":
        train, limits = config.train, {}
        if train.steps:
            limits["train.steps"] = train.steps
        if train.tokens:
            limits["train.tokens"] = order.steps_for_samples(-(-train.tokens // config.data.seq_len))
        if train.epochs:
            limits["train.epochs"] = order.steps_for_epochs(train.epochs)
        limits = limits or {"the default length": DEFAULT_STEPS}
        limit = min(limits, key=lambda key: limits[key])
        return Timeline(config, order, limits[limit], limit)

    def tokens_through(self, step: int) -> int:
        return self.order.samples_through(step) * self.config.data.seq_len

    def logs_at(self, step: int) -> bool:
        return step % self.config.log.every == 0 or step == self.steps

    def evaluates_at(self, step: int) -> bool:
        every = self.config.eval.every
        return every > 0 and (step % every == 0 or step == self.steps)

    def stops_at(self, step: int) -> bool:
        return step in (self.steps, self.config.train.stop_at)

    def reason_to_save(self, step: int) -> Reason | None:
        checkpoint = self.config.checkpoint
        if step in checkpoint.milestones:
            return Reason.MILESTONE
        if step == self.steps:
            return Reason.FINAL
        if self.stops_at(step) or (checkpoint.every and step % checkpoint.every == 0):
            return Reason.STEPS
        return None

    def saves_optimizer(self, step: int) -> bool:
        checkpoint = self.config.checkpoint
        asked_for = checkpoint.final_optimizer or step in checkpoint.milestones or step == self.config.train.stop_at
        return step < self.steps or asked_for
