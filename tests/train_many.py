"""Train each list of overrides in turn. Under a launcher, one start of the ranks serves them all."""

import gc
import json
import sys

import llmtrain

gc.set_threshold(700, 10, 1000)
for overrides in json.loads(sys.argv[1]):
    llmtrain.train(overrides)
    gc.freeze()  # DeepSpeed collects all garbage at each start, and need not walk the libraries again.
