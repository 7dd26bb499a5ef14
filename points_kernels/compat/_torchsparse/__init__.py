"""What the two torchsparse dialects share. Whatever takes a sparse tensor follows that tensor's dialect."""
