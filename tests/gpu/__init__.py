"""What `make gpu` runs. Needs only torch, Triton and pytest; without a GPU it is simulated."""
