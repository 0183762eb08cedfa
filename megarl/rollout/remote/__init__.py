"""What runs on Ray: engine replicas on GPUs of their own, and reward workers on other nodes."""
