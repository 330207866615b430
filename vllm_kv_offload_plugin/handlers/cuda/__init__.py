"""What only NVIDIA's and AMD's GPUs need: the handler, its kernel and the drivers' calls."""
