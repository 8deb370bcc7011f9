#!/usr/bin/env bash
# Train under Slurm until the run is done, however many time limits that takes. Arguments after the script go to llmtrain:
#   sbatch --nodes=4 --gpus-per-node=8 --time=24:00:00 scripts/slurm.sbatch +experiment=llama2_7b data.path=corpus
# PYTHON names the interpreter; by default .venv's if there is one here.
#SBATCH --job-name=llmtrain
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
most_crashes=${MOST_CRASHES:-3}  # In a row, with no new checkpoint between them.
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python)}

config=$("$python" -m llmtrain "$@" --cfg job) || exit
{ read -r run_dir; read -r resume; } < <("$python" -c '
import sys, yaml
config = yaml.safe_load(sys.stdin)
print(config["run"]["dir"], config["checkpoint"]["resume"], sep="\n")' <<< "$config")
ours=()
[ "$resume" = never ] && [ "${SLURM_RESTART_COUNT:-0}" -gt 0 ] && ours+=(checkpoint.resume=auto)

# llmtrain saves in time for its own limit, by how long its saves take.
if end=$(date -d "$(SLURM_TIME_FORMAT=standard squeue -h -j "$SLURM_JOB_ID" -o %e)" +%s 2>/dev/null); then
  seconds=$((end - $(date +%s) - 15))
  ours+=("train.max_minutes=$(LC_ALL=C awk "BEGIN { print ($seconds > 1 ? $seconds : 1) / 60 }")")
fi

newest_checkpoint() { find "$run_dir" -maxdepth 2 -name '*.success' -printf '%f\n' 2>/dev/null | sort -V | tail -1; }
before=$(newest_checkpoint)

# scancel and preemption both send this. Slurm requeues a preempted job itself. The trap runs once srun has ended.
trap 'echo "Slurm has ended the job."; exit 143' TERM
srun "$python" -m llmtrain "$@" "${ours[@]}"
status=$?

crashes_file=.llmtrain-crashes-$SLURM_JOB_ID
[ "$(newest_checkpoint)" = "$before" ] || rm -f "$crashes_file"
if [ "$status" = 0 ] || [ "$status" = 2 ] || [ "$(squeue -h -j "$SLURM_JOB_ID" -o %T)" != RUNNING ]; then
  rm -f "$crashes_file"
  exit "$status"
fi
if [ "$status" != 143 ]; then
  echo "$status" >> "$crashes_file"
  if [ "$(wc -l < "$crashes_file")" -ge "$most_crashes" ]; then
    echo "Giving up after $most_crashes crashes with no new checkpoint."
    rm "$crashes_file"
    exit "$status"
  fi
fi
echo "Requeueing after status $status."
scontrol requeue "$SLURM_JOB_ID"
