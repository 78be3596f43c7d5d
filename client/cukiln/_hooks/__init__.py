"""Makes a framework compile through cuKiln."""
