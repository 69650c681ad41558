"""The `derivant` command."""
