"""`nexus-trio run --hostfile`: one command starts every host's launcher over ssh.

hostfile    the list of hosts
messages    what the command and each host say to each other
driver      the command's end
agent       a host's end, which becomes its launcher
"""
