"""An operator's end of the conversation with the ranks' monitors. None of it joins a world.

observer    finds a job, and asks its ranks
status      what their answers say together, without I/O
verdict     that in one line
commands    drain, save and stop, each until it has taken effect
words       times, sizes and lists of ranks as text
"""
