"""`nexus-trio dashboard`. It needs the extra of that name.

view        what the page shows, kept up to date from a running job
recorded    the same from a file of metrics
page        the page, as one file. page.html, page.css and page.js are its parts
prometheus  a view as metrics
server      the routes, and who may use them
"""
