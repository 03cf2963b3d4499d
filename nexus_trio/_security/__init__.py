"""The cluster key, the handshake that proves it, and the encryption of streams."""
