"""The native tracker: C++ that is compiled against the user's torch and sees every allocation as it happens."""
