"""What ops fold into, and back ends run: arithmetic on whole batches, with no pixels."""
