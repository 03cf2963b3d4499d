"""Remote tasks. `_engine/messages/tasks.py` shows the frames of a call.

conversation    the two ends of one call, which send each other messages
caller          `call`, streams and remote nurseries
dispatcher      gives each call that comes a task
server          `serve`, and what a handler's call says
client          `open_client`, for a process that is no member
"""
