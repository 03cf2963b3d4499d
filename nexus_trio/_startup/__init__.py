"""Start-up: ranks meet at the rendezvous, prove that they hold the key, and connect."""
