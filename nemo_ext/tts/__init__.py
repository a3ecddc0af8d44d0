"""EasyMagpieTTS: offloading its frozen models, and conditioning it on the user's speech."""
