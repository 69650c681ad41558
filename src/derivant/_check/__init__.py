"""`dv.check`: is a derivative right, and if not, which line is wrong?"""
