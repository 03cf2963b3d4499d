"""Arrays in GPU memory. Their own library does all the work on them, and none is imported here
until a program or a peer has shown an array of its kind."""
