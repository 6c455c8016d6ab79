"""Other array libraries, each imported only when one of its arrays is passed. Internal."""
