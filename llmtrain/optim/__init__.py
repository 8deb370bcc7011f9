"""AdamW and Muon, their parameter groups (`optimizer.py`), and the learning-rate schedules (`schedules.py`).

To add a schedule, add its curve to `_DECAYS` in `schedules.py`, its name to `ScheduleName` in config/schema.py, and a
file of that name to conf/scheduler/. Any key that it needs goes in `SchedulerConfig`.
"""
