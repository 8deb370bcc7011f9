#!/usr/bin/env bash
# Train under Slurm, requeueing at each time limit until the run finishes. Arguments are passed to llmtrain:
#   sbatch --nodes=4 --gpus-per-node=8 --time=24:00:00 scripts/slurm.sbatch +experiment=llama2_7b data.path=corpus
# PYTHON names the interpreter; the default is .venv/bin/python if that exists.
#SBATCH --job-name=llmtrain
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
max_crashes=${MOST_CRASHES:-3}  # Give up after this many crashes in a row with no new checkpoint.
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python)}

# Query squeue, with retries because the scheduler of a large cluster sometimes times out.
query_job() {
  for _ in 1 2 3 4 5; do SLURM_TIME_FORMAT=standard squeue -h -j "$SLURM_JOB_ID" -o "$1" | grep . && return; sleep 3; done
}

config=$("$python" -m llmtrain "$@" --cfg job) || exit
run_dir=$("$python" -c '
import sys, yaml
config = yaml.safe_load(sys.stdin)
if config["checkpoint"]["resume"] == "never":
    sys.exit("checkpoint.resume=never would start from scratch at every requeue. Choose a new run.name instead.")
print(config["run"]["dir"])' <<< "$config") || exit 2

# Pass the remaining time to llmtrain, which stops early enough to save.
limit=()
if end=$(query_job %e | grep '^[0-9]') && end=$(date -d "$end" +%s); then
  seconds=$((end - $(date +%s) - 15))
  limit=("train.max_minutes=$(LC_ALL=C awk "BEGIN { print ($seconds > 1 ? $seconds : 1) / 60 }")")
fi

newest_checkpoint() { find "$run_dir" -maxdepth 2 -name '*.success' -printf '%f\n' 2>/dev/null | sort -V | tail -1; }
before=$(newest_checkpoint)

# scancel, preemption and the time limit all send SIGTERM. Slurm requeues a preempted job itself.
was_ended=false
trap was_ended=true TERM
srun --wait=120 "$python" -m llmtrain "$@" "${limit[@]}"
status=$?
state=$(query_job %T)
[ "${state:-RUNNING}" = RUNNING ] || was_ended=true
if $was_ended && [ -n "$end" ] && [ "$(date +%s)" -ge "$end" ]; then  # It overran the limit, which counts as a crash.
  was_ended=false
  [ "$status" = 0 ] || status=1
fi

crashes_file=.llmtrain-crashes-$SLURM_JOB_ID
[ "$(newest_checkpoint)" = "$before" ] || rm -f "$crashes_file"
if $was_ended || [ "$status" = 0 ] || [ "$status" = 2 ]; then
  rm -f "$crashes_file"
  exit "$status"
fi
if [ "$status" != 143 ]; then
  echo "$status" >> "$crashes_file"
  if [ "$(wc -l < "$crashes_file")" -ge "$max_crashes" ]; then
    echo "Giving up after $max_crashes crashes with no new checkpoint."
    rm "$crashes_file"
    exit "$status"
  fi
fi
echo "Requeueing after status $status."
scontrol requeue "$SLURM_JOB_ID"
