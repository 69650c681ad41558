"""The layers of a PyTorch model, for `derivant svd --peft`."""
