"""One save, from its arguments to the news that it is durable."""
