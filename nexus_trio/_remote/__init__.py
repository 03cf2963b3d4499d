"""Remote tasks. `_engine/messages/tasks.py` shows the conversation."""
