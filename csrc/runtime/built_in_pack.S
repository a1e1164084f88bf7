/* PRECAST_PACK_FILE comes from CMakeLists.txt. */
    .section .rodata
    .balign 64
    .global precast_built_in_pack, precast_built_in_pack_end
    .hidden precast_built_in_pack, precast_built_in_pack_end
precast_built_in_pack:
    .incbin PRECAST_PACK_FILE
precast_built_in_pack_end:
    .section .note.GNU-stack, "", @progbits
