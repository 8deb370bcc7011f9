"""The train loop, and what assembles its parts."""
