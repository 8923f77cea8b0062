"""What every layer shares: trials, errors, JSON values, text files and facts about the machine."""
