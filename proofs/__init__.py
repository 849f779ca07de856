"""What the rules mean to the solver."""
