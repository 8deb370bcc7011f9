from dataclasses import replace

from llmtrain import launch
from llmtrain.commands.arguments import Parser, job_from_options


def main(arguments: list[str]) -> int:
    parser = Parser(
        "check",
        "Test a run in a scratch folder on the same disk: train a few steps, save, resume and compare.\n"
        "Start it as you would the run, under the same launcher. run.dir is left untouched.",
        "llmtrain check +experiment=llama2_7b data.path=corpus",
    )
    parser.add_run_arguments()
    launch.run(replace(job_from_options(parser.parse_intermixed_args(arguments)), is_check=True), owns_process=True)
    return 0
