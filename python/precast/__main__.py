from precast._cli import main

raise SystemExit(main())
