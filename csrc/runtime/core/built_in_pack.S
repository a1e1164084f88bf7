/* PRECAST_PACK_FILE comes from CMakeLists.txt. `precast-build report` reads the section. */
    .section .precast_pack, "a", @progbits
    .balign 64
    .global precast_built_in_pack, precast_built_in_pack_end
    .hidden precast_built_in_pack, precast_built_in_pack_end
precast_built_in_pack:
    .incbin PRECAST_PACK_FILE
precast_built_in_pack_end:
    .section .note.GNU-stack, "", @progbits
