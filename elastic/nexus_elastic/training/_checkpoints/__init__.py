"""The file of a checkpoint, and the folder that holds them."""
