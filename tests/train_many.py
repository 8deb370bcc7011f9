"""Train each list of overrides in turn. Under a launcher, one start of the ranks serves them all."""

import json
import sys

import llmtrain

for overrides in json.loads(sys.argv[1]):
    llmtrain.train(overrides)
