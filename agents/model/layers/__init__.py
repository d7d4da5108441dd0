"""Stock layers that take their rows for one sequence, made to follow each row's own sequence in a flat batch."""
