# A Blackhole p150 with 120 cores, for ttnn's mock device.
arch: {0: blackhole}
chips: {0: [0, 0, 0, 0]}
ethernet_connections: []
chips_with_mmio: [{0: 0}]
harvesting: {0: {noc_translation: true, harvest_mask: 3, dram_harvesting_mask: 0, eth_harvesting_mask: 288, pcie_harvesting_mask: 2}}
boards: [[{board_id: 4398046511104}, {board_type: p150}, {chips: [0]}]]
