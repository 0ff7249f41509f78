"""What a test asserts on: Health and Series."""
