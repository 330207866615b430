"""What to probe, read ahead and write back, and when. Answers come in, and orders go out."""
