# Describes one Wormhole n150 to ttnn, so that it can pack tiles on a machine without a card.
arch: {0: wormhole_b0}
chips: {0: [0, 0, 0, 0]}
ethernet_connections: []
chips_with_mmio: [{0: 0}]
harvesting: {0: {noc_translation: true, harvest_mask: 1}}
boards: [[{board_id: 1649267441664}, {board_type: n150}, {chips: [0]}]]
