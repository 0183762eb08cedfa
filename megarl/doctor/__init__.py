"""`megarl doctor`: checks of the nodes and their network, none of which can hang."""
