"""`soar verify`: checks each pass, each kernel and the whole, and names the first that departs."""
