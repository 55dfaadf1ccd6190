"""What is built on top of the pass: checking, explaining and inspecting models."""
