"""The typed configuration, and how Hydra composes it. No torch, so that help and errors come at once."""
