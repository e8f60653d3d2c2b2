"""What producers and consumers both hold: messages to send, unread outcomes, credit and shared memory."""
