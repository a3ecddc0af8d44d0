"""`nemo-ext cache-codes`: speech in, Shar of codec tokens out."""
