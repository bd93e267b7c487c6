"""How a request chooses its tokens: sampling parameters and constraints."""
