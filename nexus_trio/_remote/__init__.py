"""Remote tasks. `_engine/tasks.py` shows the conversation."""
