from ._rings import Rings as Rings
