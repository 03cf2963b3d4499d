"""An operator's end of the conversation with the ranks' monitors. None of it joins a world.

caller      one question to one rank
crawl       one round of them, in which each answer leads to more ranks
observer    finds a job, and follows it
answers     what comes of a round
status      what their answers say together, without I/O
verdict     that in one line
commands    drain, save and stop, each until it has taken effect
words       times, sizes and lists of ranks as text
"""
