"""Extensions for a made-up accelerator, written against the plugin's public names only."""
