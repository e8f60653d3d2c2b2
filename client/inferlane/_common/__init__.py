"""What producers and consumers share: the state of each broker, unread outcomes, credit and shared memory."""
