"""Say why a run may fail to learn: its symptoms, the rules that judge them, and the adviser."""
