"""What both adapters need of torch: measuring tensors, and putting a module back as it was."""
