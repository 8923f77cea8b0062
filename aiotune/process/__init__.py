"""Child processes: spawning, frames, pools and the kill tree. Knows nothing of tuning."""
