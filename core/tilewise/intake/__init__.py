"""From what a user sends to requests that are known to fit."""
