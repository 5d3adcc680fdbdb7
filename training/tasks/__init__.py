"""What is predicted. Only this folder interprets labels and outputs."""
